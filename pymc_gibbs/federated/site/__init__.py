"""The site side of a round: from a model to a summary or a share."""
