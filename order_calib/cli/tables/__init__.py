"""Tables: text, JSON lines and Parquet. Nothing else in the package imports pyarrow."""
