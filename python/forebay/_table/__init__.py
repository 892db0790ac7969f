"""`FeatureTable`, and the deferred rows that pipelines gather from one."""

OPERATION = "FeatureTable"
