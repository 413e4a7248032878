"""All that only the earlier versions of the format need."""
