"""One train state, one loop and one checkpoint format, for every model that ntjax trains."""
