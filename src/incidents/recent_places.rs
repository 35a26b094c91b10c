//! Remembers where each root error has lately killed jobs.
//!
//! An outage also kills a few jobs of types that are too rare to alert. This is how its incident finds them.

use foldhash::HashMap;

use super::{Incident, IncidentPlace};
use crate::detect::root_of;
use crate::model::{Death, Name, Root, Span, Time};

/// The most places that are remembered. More take memory, and time at each search.
const MAX_PLACES: usize = 10_000;
/// How long a place is remembered after its last death. It must cover the time that a slow problem takes to alert.
const KEPT: Span = Span::from_hours(6);
/// The same time while there is no room. It need only cover the time between two searches.
const KEPT_WHEN_FULL: Span = Span::from_mins(1);

#[derive(Default)]
pub(super) struct RecentPlaces {
    places: HashMap<IncidentPlace, PlaceActivity>,
}

struct PlaceActivity {
    root: Option<Root>,
    last_death_at: Time,
}

impl RecentPlaces {
    pub fn on_death(&mut self, source: &Name, death: &Death, at: Time) {
        let place = IncidentPlace {
            source: source.clone(),
            queue: death.queue.clone(),
            origin: death.origin.clone(),
            job_type: Some(death.job_type.clone()),
            cause: Some(death.cause.id.clone()),
        };
        if let Some(activity) = self.places.get_mut(&place) {
            activity.last_death_at = activity.last_death_at.max(at);
        } else if self.places.len() < MAX_PLACES {
            self.places.insert(place, PlaceActivity { root: root_of(&death.cause, &death.error), last_death_at: at });
        }
    }

    /// Gives an incident the places in which its root has killed jobs since it began. Returns whether any is new.
    pub fn add_to(&self, incident: &mut Incident) -> bool {
        if incident.alerts.iter().all(|alert| alert.root.is_none()) {
            return false;
        }
        let (since, _) = incident.period();
        let mut has_new_place = false;
        for (place, activity) in &self.places {
            if activity.last_death_at >= since
                && activity.root.as_ref().is_some_and(|root| incident.has_root(root, None))
            {
                has_new_place |= incident.add_place(place.clone());
            }
        }
        has_new_place
    }

    pub fn forget_old(&mut self, now: Time) {
        let kept = if self.places.len() < MAX_PLACES { KEPT } else { KEPT_WHEN_FULL };
        self.places.retain(|_, activity| now - activity.last_death_at <= kept);
    }

    pub fn forget_source(&mut self, source: &Name) {
        self.places.retain(|place, _| place.source != *source);
    }
}
