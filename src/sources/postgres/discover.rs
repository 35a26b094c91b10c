//! Finds the job tables of a database in its catalog, and decides how their queues are labelled.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::Instant;

use super::DatabaseSession;
use super::sql::{identifier, literals};
use super::table::{JobTable, TablePlace};
use crate::sources::SourceError;
use crate::sources::polled::{DeadList, Finder, FoundLists, ListSearch, RequestPace};

/// The pause after reading the catalog is this many times its cost. New tables are rare.
const CATALOG_REST_FACTOR: u32 = 2000;

pub struct TableFinder {
    session: Arc<DatabaseSession>,
    /// The tables of the latest search, by key.
    tables: BTreeMap<String, Arc<JobTable>>,
    searches: RequestPace,
}

impl TableFinder {
    pub fn new(session: DatabaseSession) -> Self {
        Self { session: Arc::new(session), tables: BTreeMap::new(), searches: RequestPace::new() }
    }

    /// The user's own queries, and each table that has the name and the columns of a wanted preset.
    async fn places(&self) -> Result<Vec<TablePlace>, SourceError> {
        let settings = &self.session.settings;
        let mut places: Vec<_> =
            settings.own_queries.iter().map(|preset| TablePlace { preset: preset.clone(), schema: None }).collect();
        if settings.presets.is_empty() {
            return Ok(places);
        }
        let statement = format!(
            "SELECT n.nspname, c.relname, has_schema_privilege(n.oid, 'USAGE'), \
             (SELECT string_agg(attname, ',') FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0) \
             FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = c.relnamespace \
             WHERE c.relname IN ({}) AND c.relkind IN ('r', 'p', 'v') AND c.relpersistence <> 't' ORDER BY 1, 2",
            literals(settings.presets.iter().map(|preset| preset.table.as_str()))
        );
        let found = self.session.database.read(None, &statement).await;
        for row in found.map_err(|error| error.explain("looking for job tables"))?.rows {
            let [schema, table, may_use_schema, columns] =
                [0, 1, 2, 3].map(|index: usize| row.get(index).unwrap_or_default());
            let has_column = |column: &String| columns.split(',').any(|own| own == column);
            let preset = settings.presets.iter().find(|it| it.table == table && it.columns.iter().all(has_column));
            let Some(preset) = preset else { continue };
            if !settings.config.schemas.admits(schema) {
                continue;
            }
            if may_use_schema != "t" {
                return Err(SourceError::Denied(format!(
                    "{} is in the schema {schema}, which this role may not use: GRANT USAGE ON SCHEMA {}, or leave it \
                     out with postgres.schemas",
                    preset.library,
                    identifier(schema)
                )));
            }
            places.push(TablePlace { preset: preset.clone(), schema: Some(schema.to_owned()) });
        }
        Ok(places)
    }
}

/// What the labels of a table's queues start with, so that they differ from those of the other tables.
fn label_prefix(place: &TablePlace, all: &[TablePlace]) -> String {
    let library = &place.preset.type_name;
    let is_in_several_schemas = all.iter().filter(|other| other.preset.type_name == *library).count() > 1;
    match &place.schema {
        _ if all.len() == 1 => String::new(),
        None => format!("{}:", place.preset.table),
        Some(schema) if is_in_several_schemas => format!("{library}.{schema}:"),
        Some(_) => format!("{library}:"),
    }
}

#[async_trait]
impl Finder for TableFinder {
    async fn find(&mut self, _search: ListSearch<'_>) -> Result<FoundLists, SourceError> {
        if self.searches.is_due() {
            let started = Instant::now();
            let places = self.places().await?;
            let cost = started.elapsed().saturating_sub(self.session.database.round_trip);
            // With nothing to watch yet, the first table should be found soon.
            let factor = if places.is_empty() { 0 } else { CATALOG_REST_FACTOR };
            self.searches.rest_after(cost, factor, Duration::ZERO);

            let mut earlier = std::mem::take(&mut self.tables);
            for place in &places {
                let prefix = label_prefix(place, &places);
                let table = match earlier.remove(&place.key()) {
                    Some(table) if table.info().naming == prefix => table,
                    _ => Arc::new(JobTable::open(self.session.clone(), place.clone(), prefix).await?),
                };
                self.tables.insert(place.key(), table);
            }
        }
        let lists = self.tables.values().map(|table| table.clone() as Arc<dyn DeadList>).collect();
        Ok(FoundLists { lists, is_complete: true })
    }
}
