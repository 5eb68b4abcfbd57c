"""How much of each file a model is shown, within its token budget."""
