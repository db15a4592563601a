"""What the tree, forest and boosting models share."""
