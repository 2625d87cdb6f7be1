"""Forerun: train a language model from one job file. The Python API is `forerun.workflow`."""
