"""`--depth auto`: cheap tests on the op's own device, which only say which calls the host has to judge."""
