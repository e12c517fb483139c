"""Measures whether a short check predicts which bug-free programs end worse in half precision. About half do."""
