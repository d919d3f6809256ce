"""Does one run with `rho="auto"` do no harm, and match a sweep of the base optimizer?"""
