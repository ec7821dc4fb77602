"""Collectives, judged from small digests of what each rank gave and got."""
