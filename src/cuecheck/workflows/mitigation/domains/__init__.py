"""Leave-one-domain-out evaluation, after DomainBed (Gulrajani and Lopez-Paz, 2021)."""
