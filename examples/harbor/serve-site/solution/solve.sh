#!/bin/bash
set -e
chgrp www-data site
chmod 750 site
service nginx start
