"""Graders, which decide whether a reply is right. Evaluation and rewards share them."""
