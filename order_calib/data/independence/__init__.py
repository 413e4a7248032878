"""How many independent examples some rows are worth. docs/fitting.md gives the rule."""
