"""Tables, plots and summaries. They read only stored results."""
