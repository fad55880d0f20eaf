//! A summary as tables.

use std::fmt;

use super::{Class, Finding, Summary};
use crate::review::Moment;
use crate::text::{Columns, counted, endpoint, grouped, size};

const LEADING_ROWS: usize = 15;
const FINDING: [&str; 7] = ["COUNT", "PROGRAM", "HOST", "REASON", "FIRST", "LAST", "CELLS"];

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((first, last)) = self.counts.first.zip(self.counts.last) else {
            writeln!(f, "No records.")?;
            return self.write_missing(f);
        };
        let (records, cells) =
            (counted(self.counts.records, "record"), counted(self.cells.len() as u64, "cell"));
        writeln!(f, "{records} of {cells}, from {} to {} UTC", first.spaced(0), last.spaced(0))?;
        let [allowed, denied, failed] =
            [self.counts.allowed, self.counts.denied, self.counts.failed].map(grouped);
        writeln!(f, "{allowed} allowed, {denied} denied, {failed} failed")?;
        self.write_missing(f)?;

        let findings = self.findings();
        for (class, title) in [
            (Class::Attack, "Signs of attack"),
            (Class::MissingRule, "No rule allows"),
            (Class::ByDesign, "Refused by design"),
            (Class::Failed, "Allowed, and failed"),
        ] {
            let rows = findings.iter().filter(|finding| finding.group.class == class);
            // However many rows one sign has, it must not push another out of sight.
            table(f, title, FINDING, rows.map(|finding| (finding.group.sign, self.row(finding))))?;
        }
        let secrets = self.secrets.iter().map(|one| {
            let (secret, program, host) = (one.secret.clone(), one.program.clone(), one.host.clone());
            let [first, last] = [one.first, one.last].map(|time| self.brief(time));
            (&one.secret, [grouped(one.uses), secret, program, host, grouped(one.failed), first, last])
        });
        table(f, "Secrets", ["USES", "SECRET", "PROGRAM", "HOST", "FAILED", "FIRST", "LAST"], secrets)?;
        let hosts = self.hosts.iter();
        let hosts = hosts
            .map(|one| ((), [size(one.bytes_out), size(one.bytes_in), grouped(one.count), one.host.clone()]));
        table(f, "Bytes by host", ["OUT", "IN", "COUNT", "HOST"], hosts)?;

        let mut new = findings.iter().filter(|finding| finding.group.is_new == Some(true)).peekable();
        if self.is_compared && new.peek().is_none() {
            writeln!(f, "\nNothing is new against the earlier logs.")?;
        }
        table(f, "New against the earlier logs", FINDING, new.map(|one| (one.group.class, self.row(one))))?;
        if self.merged {
            writeln!(
                f,
                "\nThere were too many names to keep. Counts are exact; filter to see within (others)."
            )?;
        }
        Ok(())
    }
}

impl Summary {
    fn write_missing(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = if f.alternate() { usize::MAX } else { LEADING_ROWS };
        if !self.missing.is_empty() {
            writeln!(f, "\nThe counts are not complete")?;
        }
        self.missing.iter().take(rows).try_for_each(|gap| writeln!(f, "  {gap}"))?;
        write_left_out(f, self.missing.len().saturating_sub(rows) as u64)
    }

    fn row(&self, finding: &Finding) -> [String; 7] {
        let group = &finding.group;
        let cells = match group.cells.as_slice() {
            [first, rest @ ..] if rest.len() > 1 => format!("{first} and {} more", rest.len()),
            few => few.join(", "),
        };
        let (host, first, last) =
            (endpoint(&group.host, group.port), self.brief(group.first), self.brief(group.last));
        [grouped(group.count), group.who().to_owned(), host, finding.why(), first, last, cells]
    }

    /// Without the date, if every record has the same one.
    fn brief(&self, time: Moment) -> String {
        let day = |time: Option<Moment>| time.map(|time| time.millisecond().div_euclid(24 * 3_600_000));
        let whole = time.spaced(0);
        let clock = whole.split_once(' ').filter(|_| day(self.counts.first) == day(self.counts.last));
        clock.map_or(whole.clone(), |(_, clock)| clock.to_owned())
    }
}

/// Shows the leading rows of each run of rows that are of one kind. The first column is a number.
fn table<K: PartialEq, const N: usize>(
    f: &mut fmt::Formatter<'_>,
    title: &str,
    heading: [&str; N],
    rows: impl Iterator<Item = (K, [String; N])>,
) -> fmt::Result {
    let (mut shown, mut left_out, mut kind, mut of_kind) = (vec![heading.map(str::to_owned)], 0, None, 0);
    for (next, row) in rows {
        of_kind = if kind.as_ref() == Some(&next) { of_kind + 1 } else { 1 };
        kind = Some(next);
        if of_kind <= LEADING_ROWS || f.alternate() { shown.push(row) } else { left_out += 1 }
    }
    if kind.is_none() {
        return Ok(());
    }
    let digits = shown.iter().filter_map(|row| row.first()).map(String::len).max().unwrap_or(0);
    let mut columns = Columns::default();
    for row in &mut shown {
        row.iter_mut().take(1).for_each(|number| *number = format!("{number:>digits$}"));
        columns.fit(row);
    }
    writeln!(f, "\n{title}")?;
    shown.iter().try_for_each(|row| writeln!(f, "  {}", columns.line(row)))?;
    write_left_out(f, left_out)
}

fn write_left_out(f: &mut fmt::Formatter<'_>, left_out: u64) -> fmt::Result {
    if left_out > 0 {
        writeln!(f, "  and {} more, which --all shows", grouped(left_out))?;
    }
    Ok(())
}
