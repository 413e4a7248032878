"""Text and Parquet tables. Nothing else in the package imports pyarrow."""
