"""What the engines share: the plain engine, the stack of weights with its optimizer, and CUDA graphs."""
