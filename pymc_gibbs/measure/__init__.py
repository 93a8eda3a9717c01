"""Reading any model as a reference plus weighted terms, and writing one back."""
