"""PAC-Bayes bounds on the expected error of a Gibbs posterior."""
