"""Reading and replacing the results in a finished Excel or Parquet output. The rest stays as it is."""
