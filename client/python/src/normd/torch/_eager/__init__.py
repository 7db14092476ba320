"""What `accelerate` puts on a module, so that its eager calls reach the kernels."""
