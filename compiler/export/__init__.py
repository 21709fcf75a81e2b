"""Turn an artifact into files for a C program, which runs the model without Python."""
