//! Election, catalog, scheduler, the coordinator actor and the admin service.
