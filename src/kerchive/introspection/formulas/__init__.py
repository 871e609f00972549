"""Formulas: functions that only compute, and so need no consent.

A formula has no branch and no loop, and calls nothing but listed functions of Keras, TensorFlow,
NumPy and `math`. kerchive evaluates its syntax tree, and never runs it as code.
"""
