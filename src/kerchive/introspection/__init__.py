"""Reading Python code: its bytecode, its source and where it comes from. No Keras is needed."""
