"""One HTML page that shows what every pass did to a model."""
