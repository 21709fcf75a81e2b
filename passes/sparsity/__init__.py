"""The pass that skips the zeros of one-hot codes and of counts of words, and its helpers."""
