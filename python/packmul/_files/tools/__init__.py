"""What is particular to each tool whose checkpoints are read and written."""
