"""How much each rounding changes what a model computes, found with one backward pass for each sample."""
