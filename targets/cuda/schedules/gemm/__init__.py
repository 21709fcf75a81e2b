"""The schedule of matrix products and convolutions: match, then plan, then emit."""
