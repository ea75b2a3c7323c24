//! The filters that do something for each item of a list, and so could take minutes between two checks of the budget.

use minijinja::value::{Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value, filters};

use super::budget::Budget;
use super::dialect::pay_for;

pub fn bound(environment: &mut Environment<'static>, budget: Budget) {
    // These can be given one item at a time.
    for (name, filter) in [
        ("map", Value::from_function(filters::map)),
        ("select", Value::from_function(filters::select)),
        ("reject", Value::from_function(filters::reject)),
        ("selectattr", Value::from_function(filters::selectattr)),
        ("rejectattr", Value::from_function(filters::rejectattr)),
    ] {
        environment.add_filter(name, move |state: &mut State, list: Value, options: Rest<ValueOrKwargs>| {
            let mut arguments = [vec![Value::UNDEFINED], options.into_values()].concat();
            let mut results = Vec::new();
            for item in list.try_iter()? {
                budget.check_time()?;
                arguments[0] = vec![item].into();
                results.extend(filter.call(state, &arguments)?.try_iter()?);
            }
            Ok::<_, Error>(results)
        });
    }
    // These pay first for the most that they could read: for each item, their options, and the item that it is compared with.
    for (name, compares, filter) in [
        ("sort", true, Value::from_function(filters::sort)),
        ("dictsort", true, Value::from_function(filters::dictsort)),
        ("groupby", true, Value::from_function(filters::groupby)),
        ("unique", true, Value::from_function(filters::unique)),
        ("min", true, Value::from_function(filters::min)),
        ("max", true, Value::from_function(filters::max)),
        ("sum", true, Value::from_function(filters::sum)),
        ("join", false, Value::from_function(filters::join)),
    ] {
        environment.add_filter(name, move |state: &mut State, list: Value, options: Rest<ValueOrKwargs>| {
            let options = options.into_values();
            let mut count = 0_usize;
            let mut largest = 0;
            for item in list.try_iter().into_iter().flatten() {
                count += 1;
                if compares {
                    let entry = if list.kind() == ValueKind::Map { list.get_item(&item)? } else { Value::UNDEFINED };
                    largest = largest.max(budget.size_of(&item)? + budget.size_of(&entry)?);
                }
            }
            let each = options.iter().try_fold(largest, |bytes, it| budget.size_of(it).map(|size| bytes + size))?;
            pay_for(state, count.saturating_sub(1).saturating_mul(each))?;
            if name == "sum" && options.iter().any(starts_with_list) {
                // A sum of lists is lazy, and each of its items is read through all the sums before it.
                state.consume_fuel((count as u64).saturating_pow(2))?;
            }
            filter.call(state, &[vec![list], options].concat())
        });
    }
}

fn starts_with_list(option: &Value) -> bool {
    let start = if option.is_kwargs() { option.get_attr("start").unwrap_or_default() } else { option.clone() };
    matches!(start.kind(), ValueKind::Seq | ValueKind::Iterable)
}
