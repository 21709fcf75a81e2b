"""Ways to look into a model and its compilation: inspect, verify, profile, report and bench."""
