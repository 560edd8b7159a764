"""The white-box search that attacks each query separately."""
