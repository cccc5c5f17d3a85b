//! A reactor with no socket, whose tasks the test's own threads run.

use std::{
    future::pending,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
    time::Duration,
};

use tokio::sync::mpsc;

use super::*;

/// Whether the mesh's thread has been called for since the last look.
fn has_called(reactor: &Reactor) -> bool {
    reactor.0.attention.notified().now_or_never().is_some()
}

fn settle(reactor: &Reactor) {
    let claim = reactor.0.tasks.try_claim().unwrap();
    while claim.run_turn() {}
    has_called(reactor);
}

/// Starts a task that reports the thread on which it gets each message.
fn echo(
    reactor: &Reactor,
) -> (mpsc::UnboundedSender<()>, mpsc::UnboundedReceiver<thread::ThreadId>) {
    let (sender, mut messages) = mpsc::unbounded_channel();
    let (report, reports) = mpsc::unbounded_channel();
    reactor.0.tasks.spawn(async move {
        while messages.recv().await.is_some() {
            report.send(thread::current().id()).unwrap();
        }
    });
    settle(reactor);
    (sender, reports)
}

#[test]
fn a_sender_runs_the_task_itself_and_wakes_nobody() {
    let reactor = Reactor::new();
    let (sender, mut reports) = echo(&reactor);
    reactor.send_with(1, || sender.send(())).unwrap();
    assert_eq!(reports.try_recv(), Ok(thread::current().id()));
    assert!(!has_called(&reactor));
}

#[test]
fn a_message_sent_during_anothers_claim_is_left_to_it_or_to_the_meshs_thread() {
    let reactor = Reactor::new();
    let (sender, mut reports) = echo(&reactor);
    let claim = reactor.0.tasks.try_claim().unwrap();
    reactor.send_with(1, || sender.send(())).unwrap();
    assert_eq!(reactor.poller().poll(), Polled::Contended);
    assert!(reports.try_recv().is_err());
    has_called(&reactor);
    drop(claim);
    assert!(has_called(&reactor));
    settle(&reactor);
    assert!(reports.try_recv().is_ok());
}

#[actix::test]
async fn a_poller_inside_a_task_of_tokios_is_not_held_to_its_budget() {
    let reactor = Reactor::new();
    let (sender, reports) = echo(&reactor);
    for _ in 0..1000 {
        reactor.send_with(1, || sender.send(())).unwrap();
    }
    assert_eq!(reports.len(), 1000);
}

#[test]
fn a_task_that_never_rests_does_not_hold_a_sender_or_a_poller() {
    let reactor = Reactor::new();
    reactor.0.tasks.spawn(std::future::poll_fn(|cx| {
        cx.waker().wake_by_ref();
        std::task::Poll::Pending
    }));
    assert_eq!(reactor.poller().poll(), Polled::Busy);
    has_called(&reactor);
    reactor.send_with(1 << 20, || ());
    assert!(has_called(&reactor));
}

#[test]
fn a_panic_ends_only_its_own_task() {
    let reactor = Reactor::new();
    let (sender, mut reports) = echo(&reactor);
    reactor.0.tasks.spawn(async { panic!("a task fails") });
    reactor.send_with(1, || sender.send(())).unwrap();
    assert!(reports.try_recv().is_ok());
}

#[test]
fn a_lease_lapses_when_unused_and_ends_with_its_last_poller() {
    let reactor = Reactor::new();
    let lease = &reactor.0.lease;
    let is_held_after_checks = |checks| {
        (0..checks).for_each(|_| lease.expire_if_unused());
        lease.is_held()
    };
    let poller = reactor.poller();
    assert!(has_called(&reactor) && is_held_after_checks(3));
    drop(poller);
    drop(reactor.poller());
    assert!(!has_called(&reactor) && is_held_after_checks(1));
    assert!(!is_held_after_checks(1));

    let [first, second] = [reactor.poller(), reactor.poller()];
    has_called(&reactor);
    first.release();
    assert!(lease.is_held());
    second.release();
    assert!(!lease.is_held() && has_called(&reactor));
}

#[test]
fn only_a_timer_that_comes_before_the_alarm_calls_the_meshs_thread() {
    let reactor = Reactor::new();
    let timers = &reactor.0.timers;
    let start = Instant::now();
    let hours = |count: u64| start + Duration::from_secs(count * 3600);
    let calls_for = |timer: &mut Timer| timer.now_or_never().is_none() && has_called(&reactor);
    let [mut early, mut late] = [1, 3].map(|count| reactor.sleep_until(hours(count)));
    assert_eq!(timers.set_alarm(hours(2)), hours(2));
    assert!(!calls_for(&mut late));
    assert!(calls_for(&mut early));
    assert_eq!(timers.set_alarm(hours(9)), hours(1));
    drop(early);
    assert_eq!(timers.set_alarm(hours(9)), hours(3));
    timers.fire(hours(3));
    assert_eq!(timers.set_alarm(hours(9)), hours(9));
}

#[test]
fn closing_drops_every_task_and_any_later_one() {
    let reactor = Reactor::new();
    let polls = Arc::new(AtomicUsize::new(0));
    for _ in 0..2 {
        let own = Arc::clone(&polls);
        reactor.0.tasks.spawn(async move {
            own.fetch_add(1, Ordering::Relaxed);
            pending::<()>().await;
        });
        settle(&reactor);
        reactor.0.tasks.close();
        assert_eq!(Arc::strong_count(&polls), 1);
    }
    assert_eq!(polls.load(Ordering::Relaxed), 1);
}
