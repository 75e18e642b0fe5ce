use super::{SchedulingStatus::*, *};
use crate::wave::test_support::{FIRST, SECOND, THIRD, build_item};

/// Each item is its name, the names that it comes after, and its `touches`.
fn build_items(items: &[(&str, &[&str], &[&str])]) -> Vec<Arc<Item>> {
    let build = |&(name, after, touches): &(&str, &[&str], &[&str])| {
        let after = after.iter().map(|&id| id.into()).collect();
        let touches = touches.iter().map(|&pattern| pattern.into()).collect();
        Arc::new(Item { after, touches, ..(*build_item(name)).clone() })
    };
    items.iter().map(build).collect()
}

fn start_next_item(scheduler: &mut Scheduler) -> Option<ItemIndex> {
    let index = scheduler.select_next_item()?.to_index();
    scheduler.dequeue_and_reserve_paths(index);
    assert_eq!(scheduler.check_invariants(), Ok(()));
    Some(index)
}

#[test]
fn item_with_longest_chain_starts_first() {
    let items = build_items(&[("A", &[], &[]), ("B", &[], &[]), ("C", &["B"], &[])]);
    let mut scheduler = Scheduler::from_backlog(&items, None);
    assert_eq!([(); 3].map(|()| start_next_item(&mut scheduler)), [Some(SECOND), Some(FIRST), None]);
    scheduler.finish_item(SECOND);
    assert_eq!(start_next_item(&mut scheduler), Some(THIRD));
}

#[test]
fn overlapping_item_waits_until_paths_are_released() {
    let mut scheduler = Scheduler::from_backlog(&build_items(&[("A", &[], &["src"]), ("B", &[], &["src/b.rs"])]), None);
    assert_eq!([(); 2].map(|()| start_next_item(&mut scheduler)), [Some(FIRST), None]);
    assert_eq!(scheduler.find_path_blocker(SECOND), Some((FIRST, "src/b.rs", "src")));
    scheduler.release_paths(FIRST);
    assert_eq!((scheduler.get_status(FIRST), start_next_item(&mut scheduler)), (Held, Some(SECOND)));
}

#[test]
fn items_with_progress_outrank_open_items() {
    let items = build_items(&[("A", &[], &[]), ("B", &[], &[]), ("C", &[], &[])]);
    let mut scheduler = Scheduler::new(&items, &[Open, Resumable, Built], &[], false);
    assert_eq!([(); 3].map(|()| start_next_item(&mut scheduler)), [THIRD, SECOND, FIRST].map(Some));
}

#[test]
fn status_update_needs_rebuild_only_when_scope_changes() {
    let items = build_items(&[("A", &[], &[]), ("B", &[], &[])]);
    let mut scheduler = Scheduler::new(&items, &[Held, Excluded], &[], false);
    assert_eq!(scheduler.update_status(SECOND, Open), StatusUpdate::NeedsRebuild);
    assert_eq!(scheduler.update_status(FIRST, Open), StatusUpdate::Applied);
    assert_eq!([(); 2].map(|()| start_next_item(&mut scheduler)), [Some(FIRST), None]);
}

#[test]
fn item_left_deferred_violates_invariant() {
    let mut scheduler = Scheduler::from_backlog(&build_items(&[("A", &[], &[])]), None);
    scheduler.defer_item(scheduler.get_rank(FIRST));
    assert!(scheduler.check_invariants().is_err());
}
