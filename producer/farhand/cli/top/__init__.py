"""`farhand top`. Whatever comes from a job or a worker is shown as `Text`, never as markup."""
