"""From a torch module to a distir program, by running it on fake tensors."""
