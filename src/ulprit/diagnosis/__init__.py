"""From one failing call to its rate, triggers, signature and smallest form. No framework is imported here."""
