"""The passes that make a forward and a backward program of a graph that needs gradients."""
