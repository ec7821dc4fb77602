"""Dense linear algebra, judged by residuals and structure as in LAPACK's tests.

A factorisation has many valid answers, and an ill-conditioned solve has no accurate one. So most rules
here ask whether the result is exact for a nearby matrix. `bounds` says how near.
"""
