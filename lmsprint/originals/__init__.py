"""The flags of the projects that the recipes replace, so that their commands carry over."""
