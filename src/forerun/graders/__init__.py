"""Graders, which decide whether a reply is right. Evaluation and rewards share them."""

from forerun.graders.grader import Grade, Grader

__all__ = ["Grade", "Grader"]
