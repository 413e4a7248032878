"""One `Family` for each kind of map: how it is trained, and how its folds become one map."""
