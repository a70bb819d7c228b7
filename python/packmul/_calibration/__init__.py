"""Running a model on real inputs, to choose its layers' formats and to round them to suit."""
