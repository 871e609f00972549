"""Reading the bytecode of any Python from 2.7 on, as data. None of it is loaded or run."""
