"""`verify` and `assert_correct`: a kernel or its result against a reference function, in any framework."""
