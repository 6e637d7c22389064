//! A report as a table, and as JUnit XML.

use std::time::Duration;

use anyhow::Result;
use quick_junit::{NonSuccessKind, Property, TestCase, TestCaseStatus, TestSuite};

use super::{Check, Checks, Fleet, Report};
use crate::report::Status;

fn title(report: &Report) -> String {
    report.digest.map_or(report.name.clone(), |digest| format!("{} {digest}", report.name))
}

pub fn table(report: &Report) -> String {
    format!("{}\n{}", title(report), rows(&report.checks))
}

/// A row for each node, then the checks of those that failed.
pub fn fleet(fleet: &Fleet) -> String {
    let node = |report: &Report| report.node.clone().unwrap_or_default();
    let width = fleet.nodes.iter().map(|report| node(report).len()).max().unwrap_or(0);
    let mut lines = vec![format!("{} {}", fleet.name, fleet.digest)];
    for report in &fleet.nodes {
        let mut facts = Vec::from_iter(report.gpus.first().map(|gpu| format!("{} x {}", report.gpus.len(), gpu.name)));
        facts.extend(report.driver.iter().map(|driver| format!("driver {driver}")));
        let failed = report.checks.0.iter().filter(|check| check.finding.status == Status::Failed);
        facts.push(counts(&report.checks));
        facts.extend(failed.take(1).map(|check| format!("first: {}", check.name)));
        lines.push(format!(
            "  {:<8} {:<width$}  {}",
            if report.ok { "passed" } else { "FAILED" },
            node(report),
            facts.join("; ")
        ));
    }
    let shown = fleet.nodes.iter().filter(|report| !report.ok || fleet.nodes.len() == 1);
    lines.extend(shown.map(|report| format!("\n{}\n{}", node(report), rows(&report.checks))));
    lines.join("\n")
}

fn counts(checks: &Checks) -> String {
    let [passed, failed, not_run] = [Status::Passed, Status::Failed, Status::NotRun].map(|status| checks.count(status));
    format!("{passed} passed, {failed} failed, {not_run} not run")
}

pub fn rows(checks: &Checks) -> String {
    let width = checks.0.iter().map(|check| check.name.chars().count()).max().unwrap_or(0).min(40);
    let mut lines = Vec::new();
    for Check { name, finding, seconds } in &checks.0 {
        let (status, time) = match finding.status {
            Status::Passed => ("passed", format!("{seconds:.1}s")),
            Status::Failed => ("FAILED", format!("{seconds:.1}s")),
            Status::NotRun => ("not run", String::new()),
        };
        let mut detail = finding.detail.lines();
        lines.push(
            format!("  {status:<8} {name:<width$} {time:>6}  {}", detail.next().unwrap_or_default())
                .trim_end()
                .to_owned(),
        );
        let warnings = finding.warnings.iter().map(|warning| format!("warning: {warning}"));
        let hint = finding.hint.iter().map(|hint| format!("hint: {hint}").replace('\n', "\n               "));
        lines.extend(detail.map(str::to_owned).chain(warnings).chain(hint).map(|line| format!("           {line}")));
    }
    lines.push(format!("Checks: {}.", counts(checks)));
    lines.join("\n")
}

pub fn junit(reports: &[Report]) -> Result<String> {
    Ok(quick_junit::Report::new("mlimg verify").add_test_suites(reports.iter().map(suite)).to_string()?)
}

fn suite(report: &Report) -> TestSuite {
    let name = report.node.as_ref().map_or(report.name.clone(), |node| format!("{} on {node}", report.name));
    let mut suite = TestSuite::new(&name);
    suite
        .add_properties(report.digest.map(|digest| Property::new("digest", digest.to_string())))
        .add_property(("runtime", report.runtime));
    suite.add_properties(report.driver.as_ref().map(|driver| Property::new("driver", driver.to_string())));
    suite.add_properties(report.gpus.iter().map(|gpu| ("gpu", gpu.name.as_str())));
    for Check { name: check, finding, seconds } in &report.checks.0 {
        let mut status = match finding.status {
            Status::Passed => TestCaseStatus::success(),
            Status::NotRun => TestCaseStatus::skipped(),
            Status::Failed => TestCaseStatus::non_success(NonSuccessKind::Failure),
        };
        status.set_message(finding.detail.lines().next().unwrap_or_default());
        status.set_description(format!("{}\n{}", finding.detail, finding.hint.as_deref().unwrap_or_default()));
        let mut case = TestCase::new(check, status);
        case.set_classname(&name).set_time(Duration::from_secs_f64(*seconds));
        case.set_system_out([finding.warnings.as_slice(), std::slice::from_ref(&finding.log)].concat().join("\n"));
        suite.add_test_case(case);
    }
    suite
}
