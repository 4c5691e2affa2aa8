"""An encoder's features, and the classifiers and scores that training and scoring share."""
