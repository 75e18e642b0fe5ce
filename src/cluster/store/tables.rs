//! Statements on the `members` and `claims` tables that several operations share.

use sqlx::{AnyConnection, Row, any::AnyRow};

use super::protocol::Membership;
use crate::{
    ledger::to_sql_integer,
    model::{BudgetUsage, MemberState, from_wire_name},
};

pub(super) struct MemberRow {
    pub(super) run_id: i64,
    pub(super) state: MemberState,
    pub(super) is_in_round: bool,
    pub(super) is_expired: bool,
    /// Its position in the queue for the landing lock.
    pub(super) ticket: Option<i64>,
    pub(super) usage: BudgetUsage,
}

/// Lists the active members, and the inactive ones of the round of `membership`.
pub(super) async fn list_member_rows(
    connection: &mut AnyConnection,
    membership: &Membership,
) -> sqlx::Result<Vec<MemberRow>> {
    let query = sqlx::query(
        "SELECT run, state, round, lease_until - (SELECT now FROM clock) AS lease_left, ticket, spent, running,
         reserved, items, jobs FROM members
         WHERE wave = $1 AND (round = $2 OR state IN ('opening', 'running')) ORDER BY run",
    );
    let decode_row = |row: AnyRow| {
        let get_integer = |column| row.try_get::<i64, _>(column);
        Ok(MemberRow {
            run_id: get_integer("run")?,
            state: parse_member_state(&row.try_get::<String, _>("state")?),
            is_in_round: row.try_get::<String, _>("round")? == membership.round,
            is_expired: get_integer("lease_left")? < 0,
            ticket: row.try_get("ticket")?,
            usage: BudgetUsage {
                spent_tokens: get_integer("spent")? as u64,
                running_tokens: get_integer("running")? as u64,
                reserved_tokens: get_integer("reserved")? as u64,
                item_count: get_integer("items")? as usize,
                job_count: get_integer("jobs")? as usize,
            },
        })
    };
    let rows = query.bind(&membership.wave).bind(&membership.round).fetch_all(connection).await?;
    rows.into_iter().map(decode_row).collect()
}

/// Gives the claims of run `from` to run `to`, or frees them if `to` is `None`.
pub(super) async fn transfer_claims(
    connection: &mut AnyConnection,
    wave: &str,
    from: i64,
    to: Option<i64>,
    version: i64,
) -> sqlx::Result<()> {
    let update = sqlx::query("UPDATE claims SET holder = $1, version = $2, writer = 0 WHERE wave = $3 AND holder = $4");
    update.bind(to).bind(version).bind(wave).bind(from).execute(connection).await.map(drop)
}

/// Caps `count` so that the database can add two usage columns without overflow.
pub(super) fn to_usage_column(count: u64) -> i64 {
    to_sql_integer(count).min(i64::MAX / 2)
}

pub(super) fn parse_member_state(state: &str) -> MemberState {
    from_wire_name(state).unwrap_or(MemberState::Lost)
}
