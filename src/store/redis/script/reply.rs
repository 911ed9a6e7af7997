//! Splits the reply to a run of the script into the answers to its calls.
//!
//! The reply is the answers' numbers, packed one after the other. If some answers have a ban, a text
//! or an error, it is an array: those numbers, and then the place and the value of each such answer.

use redis::{ServerError, Value};

use super::call::sharers;
use super::{Answer, Answers, Call, Request};

type Answered<T> = Result<T, ServerError>;

/// The answers or the error for each of a run's `calls`, or `None` if the reply is not the script's.
pub(crate) fn read_reply(reply: &Value, calls: &[&Call]) -> Option<Vec<Answered<Answers>>> {
    let (packed, others) = match reply {
        Value::Array(values) => values.split_first()?,
        packed => (packed, &[][..]),
    };
    let Value::BulkString(packed) = packed else { return None };
    let numbers = packed.as_chunks().0.iter().map(|&bytes| f64::from_le_bytes(bytes) as u64);
    let mut reader = Reader { numbers, others, place: 0 };

    let mut results = Vec::with_capacity(calls.len());
    for calls in sharers(calls) {
        match calls {
            [call] => results.push(reader.call(call)?),
            _ => reader.shared_step(calls, &mut results)?,
        }
    }
    (reader.numbers.next().is_none() && reader.others.is_empty()).then_some(results)
}

struct Reader<'a, Numbers> {
    numbers: Numbers,
    others: &'a [Value],
    /// How many answers have been read.
    place: i64,
}

impl<Numbers: Iterator<Item = u64>> Reader<'_, Numbers> {
    fn answer(&mut self, request: &Request) -> Option<Answered<Answer>> {
        let (answer, place) = (Answer::read(request, &mut self.numbers)?, self.place);
        self.place += 1;
        match self.others {
            [Value::Int(at), other, later @ ..] if *at == place => {
                self.others = later;
                match other {
                    Value::ServerError(error) => Some(Err(error.clone())),
                    other => answer.with(other).map(Ok),
                }
            }
            _ => Some(Ok(answer)),
        }
    }

    fn call(&mut self, call: &Call) -> Option<Answered<Answers>> {
        let (mut answers, mut error) = (Answers::default(), None);
        for (_, request) in call.requests.iter() {
            match self.answer(request)? {
                Ok(answer) => answers.push(answer),
                Err(found) => _ = error.get_or_insert(found),
            }
        }
        Some(error.map_or(Ok(answers), Err))
    }

    /// Each answer is for the next caller, and is followed by how many more it is for.
    fn shared_step(
        &mut self,
        mut calls: &[&Call],
        results: &mut Vec<Answered<Answers>>,
    ) -> Option<()> {
        while let Some(first) = calls.first() {
            let request = &first.requests[0].1;
            let mut answer = self.answer(request)?;
            let is_admitted = answer.as_ref().is_ok_and(|answer| !request.is_refused_by(answer));
            let followers = usize::try_from(self.numbers.next()?).ok()?;
            let answered;
            (answered, calls) = calls.split_at_checked(followers.checked_add(1)?)?;
            for call in answered {
                results.push(answer.clone().map(Answers::One));
                answer = answer.map(|it| it.after(if is_admitted { call.cost() } else { 0 }));
            }
        }
        Some(())
    }
}
