"""Selection policies: rules and fitted selectors, their scores, their files and their exporters."""
