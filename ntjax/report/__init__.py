"""Tables, figures and pages, drawn from a work directory alone."""
