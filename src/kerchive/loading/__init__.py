"""`load` and `restore`, and finding the file that a source stands for."""
